"""Everything that runs a model: three back ends, and scoring, answering and extraction on them."""
