"""The routes for OpenAI clients, at the address where hosted Tinker has them."""
