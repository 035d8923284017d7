"""The daemon over HTTP: the control API, the gateway, and the server that carries them."""
