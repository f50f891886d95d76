"""What the blobs and operators of a net are for, as export, placement and editing all need to know."""
