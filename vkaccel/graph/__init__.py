"""The one intermediate representation: tensors, operators and their rules."""
