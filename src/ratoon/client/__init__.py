"""What programs and front ends call: `Runner`, `Threads`, and the service built on them."""
