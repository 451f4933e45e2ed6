"""What the formats are built from: files, buckets, locks, codecs, and readers of raw bytes."""
