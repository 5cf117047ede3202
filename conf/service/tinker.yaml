# The hosted service, or any compatible server through service.base_url or TINKER_BASE_URL.
kind: tinker
