"""Mail, timers and state that outlive the program. docs/durable.md says what is promised."""
