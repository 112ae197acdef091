"""Sources, row formats, tokenizing, the packers and the plan. No torch and no Ray."""
