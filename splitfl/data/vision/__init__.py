"""Images: from folders, tables and annotations in COCO's format."""
