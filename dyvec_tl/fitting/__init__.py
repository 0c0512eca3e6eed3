"""From shots to a vector, and from several tasks to a shared map."""
