"""What tests share: small data, references and stand-ins."""
