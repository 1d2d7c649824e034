"""The one intermediate representation: tensors, operators, their rules, and a builder."""
