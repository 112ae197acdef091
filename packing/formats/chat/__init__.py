"""From messages to tokens: reading a chat's cells, rendering its template, and finding its targets."""
