"""Tools that a model calls, given as TRL takes them: functions, and the methods of an environment."""
