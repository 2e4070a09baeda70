"""What `mmsparse export` does. The command and its files are public, and these modules are not."""
