"""The shipped configs, installed as `jaxdecode.configs`."""
