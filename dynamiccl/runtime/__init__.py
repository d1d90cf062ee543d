"""The only user of torch: interception, execution, probing and agreement."""
