"""What `mmsparse init` does: from a folder of labelled clouds to the text of a config."""
