"""What routers do in a pass: their statistics, the balance terms made from those, and replay of given routes."""
