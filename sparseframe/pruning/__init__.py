"""Everything that makes zeros, and keeps them."""
