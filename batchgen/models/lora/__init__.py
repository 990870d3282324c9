"""Reading PEFT adapters, and applying any mix of them in one step."""
