"""How ranks find each other, and agree through a coordinator. It imports no torch."""
