"""The Hopper path: blocks stay in shared memory while the tokens that picked them stream past."""
