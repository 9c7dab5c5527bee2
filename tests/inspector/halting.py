"""A model provider that halts in the middle of a stream, so that a test can look at half a reply."""

import threading

from agents.provider import Provider


class HaltingProvider(Provider):
    """After a first word that ends with three dots, it waits for `may_go_on`."""

    def __init__(self):
        super().__init__()
        self.may_go_on = may_go_on = threading.Event()

        class Handler(self.RequestHandlerClass):
            def send_chunk(self, data):
                super().send_chunk(data)
                if b"..." in data:
                    may_go_on.wait()

        self.RequestHandlerClass = Handler

    def handle_error(self, request, client_address):
        """A client that was interrupted has hung up."""
