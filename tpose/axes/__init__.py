"""From the text that spells an order of axes to the `AxisMap` of one array."""
