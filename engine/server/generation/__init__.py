"""From a request's prompt to the events of its reply, whatever the protocol."""
