"""What goes with a function besides what it holds, as the driver finds it. No stored pickle names these modules."""
