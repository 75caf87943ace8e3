"""Between a robot and the model: its cameras, state, actions and prompt, as training treated them."""
