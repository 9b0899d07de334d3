"""The general product C ← α A B + β C, with A, B or both in TLR form: its plan, and the back ends that follow it."""
