"""Which problems a command was asked for: on its command line, in batch files or in logs."""
