"""`--split`: which arrays have an axis that is split, and what each piece takes and is called."""
