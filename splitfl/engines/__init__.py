"""An engine builds a stage: one party's sub-network with its optimizer."""
