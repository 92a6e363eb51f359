-- Which of these messages to a bank are about a lost or stolen card? `label` is the data set's own.
SELECT text, label
FROM 'examples/banking77.csv'
WHERE AI.IF(PROMPT('Is {0} about a lost or stolen card?', text));
