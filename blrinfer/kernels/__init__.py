"""Products with compressed matrices: plans, the back ends and the choice between them."""
