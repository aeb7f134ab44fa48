"""The `demo` command and its rendered scenes."""
