"""A server in, a typed result out."""
