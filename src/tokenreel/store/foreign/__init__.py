"""Other tools' token files. A format is a file here, and an entry in `formats.FORMATS`."""
