"""From a plan to a graph of plain ATen operators that runs fast."""
