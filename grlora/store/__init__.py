"""Folders on a disk or on S3, and what guards and fills them."""
