"""The audit: every test of one vector, read into plain sentences, on one page."""
