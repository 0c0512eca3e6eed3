"""What users keep: interventions, vectors and shared maps, with their files and notebook views."""
