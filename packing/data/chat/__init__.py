"""Chats: from each row format to messages, and from messages to text with its targets."""
