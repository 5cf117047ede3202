"""`method.agent`: the user's own agent plays the episodes, and talks to the model as it would to OpenAI."""
