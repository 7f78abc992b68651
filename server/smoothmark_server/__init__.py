"""The provider: watermarks, detectors, and an OpenAI-style API that serves a watermarked model."""
