"""The daemon and the command line: hardware, the model library, workers, the control API and the gateway."""
