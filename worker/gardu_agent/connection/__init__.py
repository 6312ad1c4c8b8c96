"""The agent's main loop: joins the fleet, follows the server's desired state and reports back."""
