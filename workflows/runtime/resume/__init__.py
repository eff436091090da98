"""What a resumed run reuses, and when it must stop rather than act again."""
