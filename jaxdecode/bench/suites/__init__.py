"""The cases that `jaxdecode bench` times, with their rivals and targets."""
