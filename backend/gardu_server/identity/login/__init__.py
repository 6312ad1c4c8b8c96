"""How a person proves who they are: passwords, codes, emailed links and single sign-on."""
