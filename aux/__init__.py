"""The auxiliary peer: a full replica that does not train, and watches those that do."""
