"""Each module has real runs of one library, for the `libraries` environment: python -m libraries.NAME FOLDER."""
