"""A client for a language model at an OpenAI-compatible endpoint.

The `lumina` method may ask such a model for advice, and `research.questions` scores one.

- `client`: `Endpoint`, through which they ask. It counts failures, and does not raise them.
- `chat`: sends one prompt over HTTP.
- `replies`: reads a reply, and finds the option that it chose.
"""
