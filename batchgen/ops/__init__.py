"""Everything in a forward pass but attention, behind one interface."""
