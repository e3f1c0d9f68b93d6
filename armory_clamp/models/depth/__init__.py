"""The depth model: a detector that sees no RGB, so no printed patch can move it."""
