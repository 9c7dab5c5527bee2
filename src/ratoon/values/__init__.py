"""Values: as bytes, as copies, as fingerprints and as JSON. Nothing here does I/O."""
